"""Who is alive, who is late, and who is to blame."""
