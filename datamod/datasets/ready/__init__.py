"""Finding the labels and columns of users' own dataset objects, which declare no fields."""
