from fedsgd.cli.main import main

main()
