"""The contract between client, server and guest. All but `v1` and `status` is stdlib-only."""
