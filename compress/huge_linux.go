package compress

import "golang.org/x/sys/unix"

// preferHugePages is for bytes that are about to be written whole. In small pages, their first
// touch takes longer than coding them.
func preferHugePages(b []byte) {
	const least = 4 << 20 // less may have no whole huge page, and may lie in the Go heap
	if len(b) >= least {
		_ = unix.Madvise(b, unix.MADV_HUGEPAGE) // only advice
	}
}
