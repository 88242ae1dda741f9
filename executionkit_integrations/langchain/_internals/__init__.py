"""All that inspects or changes somebody else's objects. No class or module of theirs is patched.

A callback is told neither which model calls it nor whether it may await, but the stack shows.

dispatch:
    Reads which code fetches a callback, and which callback manager is calling.
    Changes the order of one run's handlers, and adds a filter to LangChain's callback log.
models:
    Reads the local variables of a model's running methods.
    Changes the fields of our own copy of a model.
embeddings:
    Changes the clients of our own copy of an OpenAI model, to read their replies.
"""
