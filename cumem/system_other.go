//go:build !linux

package cumem

import "time"

func pause(d time.Duration) { time.Sleep(d) }

// closeOnExec is never called here, where no device exports descriptors.
func closeOnExec(uintptr) {}
