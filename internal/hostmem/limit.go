package hostmem

import (
	"sync"

	"github.com/KimMachineGun/automemlimit/memlimit"
)

// Limit returns the bytes of memory that the process may use: the machine's, or its container's
// if that has less.
func Limit() int64 { return limit() }

var limit = sync.OnceValue(func() int64 {
	least := uint64(capacity)
	for _, source := range [...]memlimit.Provider{memlimit.FromSystem, memlimit.FromCgroup} {
		if n, err := source(); err == nil {
			least = min(least, n)
		}
	}
	return int64(least)
})
