"""The sites' tables: reading and cleaning them, and agreeing on their columns from summaries alone."""

from fedcm_lightning.data.agreement import agree
from fedcm_lightning.data.checks import Check, check
from fedcm_lightning.data.columns import ColumnType
from fedcm_lightning.data.files import write_table
from fedcm_lightning.data.schema import Schema
from fedcm_lightning.data.settings import TableSettings
from fedcm_lightning.data.sites import prepare_sites, read_sites
from fedcm_lightning.data.summary import SiteSummary, summarise
from fedcm_lightning.data.types.discrete import Discrete
from fedcm_lightning.data.types.image import Image
from fedcm_lightning.data.types.numeric import Numeric

__all__ = [
    "Check",
    "ColumnType",
    "Discrete",
    "Image",
    "Numeric",
    "Schema",
    "SiteSummary",
    "TableSettings",
    "agree",
    "check",
    "prepare_sites",
    "read_sites",
    "summarise",
    "write_table",
]
