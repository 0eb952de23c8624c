"""Users' files and values as data sets of arrays. Nothing here knows a unit or a device."""
