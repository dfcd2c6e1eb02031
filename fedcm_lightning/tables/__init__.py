"""The sites' tables: reading and cleaning them, and agreeing on their columns from summaries alone."""

from fedcm_lightning.tables.checks import Check, check
from fedcm_lightning.tables.columns import ColumnType
from fedcm_lightning.tables.files import write_table
from fedcm_lightning.tables.harmonisation import agree
from fedcm_lightning.tables.schema import Schema
from fedcm_lightning.tables.settings import TableSettings
from fedcm_lightning.tables.sites import prepare_sites, read_sites
from fedcm_lightning.tables.summary import SiteSummary, summarise
from fedcm_lightning.tables.types.discrete import Discrete
from fedcm_lightning.tables.types.image import Image
from fedcm_lightning.tables.types.numeric import Numeric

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
