"""Results and chains in netCDF files, and what tells one problem from another."""
