"""Tokens, words and subtitles."""
