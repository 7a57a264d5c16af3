"""`chat`: a conversation with a session, in a terminal."""
