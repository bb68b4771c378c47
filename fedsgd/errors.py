"""The errors that fedsgd raises on purpose. The command line prints them without a traceback."""


class FedSGDError(Exception):
    """Base of every error whose message is written for the user."""


class SettingError(FedSGDError, ValueError):
    """A setting, a file or a combination of parts cannot be used."""


class DivergenceError(FedSGDError, ArithmeticError):
    """The weights became infinite, NaN or absurdly large at `step` of run number `run`.

    `agent` is the one that gave NaN or infinity, if it was a single one.
    """

    def __init__(self, message: str, step: int = 0, run: int = 0, agent: int | None = None) -> None:
        super().__init__(message)
        self.step, self.run, self.agent = step, run, agent
