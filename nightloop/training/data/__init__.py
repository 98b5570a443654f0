"""From text files to packed token files, in memory that does not grow with the corpus."""
