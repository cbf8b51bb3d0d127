"""The programs that Deno runs. The server finds them beside this file."""
