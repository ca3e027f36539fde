"""The kernel language.

    source -> translate -> tree -> body -> program -> C++

`translate` types a Python function for one set of arguments. `body` works out what the tree
touches and which of its checks can be settled before a launch. A `program` is one or more bodies
behind an entry point, and `emit` writes their C++ against the headers in this directory.
"""
