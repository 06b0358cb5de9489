"""Writes grammars in llguidance's Lark.

A mask that forbids a valid value does not fail: it steers the model to another valid value, silently. So a grammar
here allows every order and spelling that it can. Where it cannot follow a keyword exactly it allows too much, and
the finished value is checked against the schema.
"""
