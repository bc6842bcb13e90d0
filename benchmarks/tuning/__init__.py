"""How near `tune` comes to the best tile of the vendor's grid, and how much sooner."""
