"""What a column means, wherever its rows lie. These take Arrow columns, and know no files."""
