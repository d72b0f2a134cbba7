"""Reading files in place from archives and from remote stores."""
