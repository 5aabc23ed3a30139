"""Turns results into verdicts, tables and saved JSON."""
