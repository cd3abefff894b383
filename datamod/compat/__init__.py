"""The only modules that touch private parts of other libraries, one for each library."""
