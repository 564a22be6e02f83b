"""The runs behind the manual's figures, and the tables made from them."""
