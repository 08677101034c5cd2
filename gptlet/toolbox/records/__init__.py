"""From records to documents: JSON, tables, Parquet and notebooks."""
