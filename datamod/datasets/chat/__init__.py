"""`dataset=chat`: conversations that are the rows of a table."""
