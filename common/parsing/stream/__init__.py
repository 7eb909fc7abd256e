"""A parser's two ends, which know no format.

scanner.py                  the input, with hold-back
sink.py, events.py          the output
code_spans.py               where the output is Markdown code, in which a call is an example
whole.py                    whole calls, from their events
"""
