"""The setting language: one JSON object that describes a language model completely."""
