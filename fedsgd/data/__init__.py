"""What training needs from data. The datamodules that users pick are in `fedsgd.datamodules`."""

from fedsgd.data.module import AgentData, RowData
from fedsgd.data.sources import Endless, Rows, Source

__all__ = ["AgentData", "Endless", "RowData", "Rows", "Source"]
