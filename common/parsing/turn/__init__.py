"""Reads the parts of an assistant's turn.

answer.py, call_reader.py   text with sections of calls, and one call
channels.py, harmony.py     turns that are a series of messages
answer_start.py             only where the answer begins, for stop strings
"""
