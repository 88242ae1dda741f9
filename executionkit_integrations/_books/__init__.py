"""The rules of the books: what each event changes in a store. Written once, for every store."""
