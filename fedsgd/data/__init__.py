"""What training needs from data. The datamodules that users pick are in `fedsgd.datamodules`."""

from fedsgd.data.dependent import Dependent
from fedsgd.data.module import AgentData, Source
from fedsgd.data.row_data import RowData
from fedsgd.data.sources import Endless, Rows

__all__ = ["AgentData", "Dependent", "Endless", "RowData", "Rows", "Source"]
