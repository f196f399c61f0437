package tracker

import "os"

// SyncWith replaces the system's sync for the files of t, which has not written any yet.
func SyncWith(t *Tracker, sync func(*os.File) error) { t.buffers.files.Sync = sync }
