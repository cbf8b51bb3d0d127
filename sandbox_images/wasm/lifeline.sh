# Leads a sandbox's process group. Only the server holds the other end of stdin, so the read
# returns when the server ends in any way, and the group dies however busy Deno is.
trap '' HUP INT TERM
read -r _
kill -s KILL 0
