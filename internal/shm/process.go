package shm

import (
	"errors"
	"fmt"
	"os"

	"github.com/prometheus/procfs"
)

// A Process names a process to those in its namespaces, also after its id has been used again.
type Process struct{ ID, Start uint64 }

// Self returns this process, and the names of its namespaces of processes and of the network.
func Self() (_ Process, namespaces string, _ error) {
	p, err := procfs.Self()
	if err != nil {
		return Process{}, "", err
	}
	stat, err := p.Stat()
	pids, err1 := os.Readlink("/proc/self/ns/pid")
	network, err2 := os.Readlink("/proc/self/ns/net")
	return Process{uint64(p.PID), stat.Starttime}, fmt.Sprint(pids, " ", network), errors.Join(err, err1, err2)
}

// Ending reports whether the system has begun to end p, and is not done. It closes the files of
// such a process in no certain order, so its locks may be gone while a driver still runs its kernels.
func (p Process) Ending() bool {
	proc, err := procfs.NewProc(int(p.ID))
	var stat procfs.ProcStat
	if err == nil {
		stat, err = proc.Stat()
	}
	// Its memory goes before its files, and the last of its threads closes those.
	return err == nil && stat.Starttime == p.Start && stat.VSize == 0 && (stat.State != "Z" || stat.NumThreads > 1)
}
