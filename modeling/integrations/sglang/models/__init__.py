"""SGLang imports each module here, and takes its `EntryClass`."""
