//go:build !linux

package cumem

import "time"

func pause(d time.Duration) { time.Sleep(d) }
