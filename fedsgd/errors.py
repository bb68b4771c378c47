"""The errors that fedsgd raises on purpose. The command line prints them without a traceback."""


class FedSGDError(Exception):
    """Base of every error whose message is written for the user."""


class SettingError(FedSGDError, ValueError):
    """A setting, a file or a combination of parts cannot be used."""


class ResumeError(SettingError):
    """The stored run is not the one that is asked for, or cannot go on."""

    def __str__(self) -> str:
        return f"The run cannot be resumed. {self.args[0]}"


class StorageError(FedSGDError, OSError):
    """A run's file cannot be written, or is damaged."""


class DivergenceError(FedSGDError, ArithmeticError):
    """The weights became infinite, NaN or absurdly large at `step` of run number `run`.

    `agent` is the one that gave NaN or infinity, if it was a single one.
    """

    def __init__(self, message: str, step: int = 0, run: int = 0, agent: int | None = None) -> None:
        super().__init__(message)
        self.step, self.run, self.agent = step, run, agent


class RankError(FedSGDError, RuntimeError):
    """Another process of the job has failed, or cannot be reached."""
