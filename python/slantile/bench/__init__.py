"""`slantile bench`: the operators beside their peers and the machine's ceilings."""
