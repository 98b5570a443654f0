"""The brief, which tells an agent where the search stands. `text` puts its parts together."""
