"""`--report`: one page, which needs no other file, on what a compilation did and how fast the result is.

The page is built as a tree of elements, so whatever comes from a user's files can only be text.
"""
