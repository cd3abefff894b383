"""The only modules that touch private parts of other libraries, or names of earlier releases."""
