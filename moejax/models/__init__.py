"""Model families: their configs, their modules and their weight names in other libraries."""
