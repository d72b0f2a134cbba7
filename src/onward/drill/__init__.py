"""`onward drill`: short runs that are killed, and what their agreement does and does not prove."""
