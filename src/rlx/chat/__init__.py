"""All that is particular to one model family's way of writing: its template, reasoning, tool calls and end tokens."""
