"""Finds the items that may touch one element, and makes their updates atomic or refuses them.

`terms` gives each access's element and guard as symbolic values. `collisions` turns a pair of those
into integer constraints for `solver`. `updates` finds and rewrites each read-modify-write, once
`guards` has rearranged the `if`s around it, and `rules` decides what to do with a launch.
It may import whatever `analysis` may, and its modules.
"""
