"""From files to tasks, in an order that can be resumed."""
