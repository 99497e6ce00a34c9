from ._molecules import bin_molecules as bin_molecules
from ._read import read as read
