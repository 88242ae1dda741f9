"""Loads the pickles of the first release, which name private modules that have since moved.

`paths` puts something at each old path. Old private objects load as the inert `stand_ins`, and
`upgrades` reads the arguments of today's public constructors out of them. So nothing here depends
on how today's private classes are laid out, and the rest of the package is free to change.
"""
