"""The results of a sweep: their statistics, storage format, tables, figures and HTML report."""
