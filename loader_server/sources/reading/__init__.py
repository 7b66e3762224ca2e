"""A reader for each format. Each gives `Rows`: typed Arrow columns, with what the format states."""
