"""The one pipeline that every tool runs through."""
