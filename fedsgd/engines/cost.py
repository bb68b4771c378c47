def is_faster_batched(graph, runs): return False
