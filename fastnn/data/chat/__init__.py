"""Conversations, through a chat template, into packed rows with a loss on the answers."""
