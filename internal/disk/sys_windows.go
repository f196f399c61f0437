package disk

import (
	"errors"
	"os"
	"syscall"
	"unsafe"

	"golang.org/x/sys/windows"
)

// Values of FILE_INFORMATION_CLASS.
const (
	fileAccessInformation = 8
	fileModeInformation   = 16
)

func accessOf(fd uintptr) (access, error) {
	query := func(class uint32) (bits uint32, err error) {
		var status windows.IO_STATUS_BLOCK
		err = windows.NtQueryInformationFile(windows.Handle(fd), &status, (*byte)(unsafe.Pointer(&bits)), 4, class)
		return bits, err
	}
	rights, rightsErr := query(fileAccessInformation)
	mode, modeErr := query(fileModeInformation)
	return access{
		read:    rights&windows.FILE_READ_DATA != 0,
		write:   rights&windows.FILE_WRITE_DATA != 0,
		appends: rights&(windows.FILE_WRITE_DATA|windows.FILE_APPEND_DATA) == windows.FILE_APPEND_DATA,
		direct:  mode&windows.FILE_NO_INTERMEDIATE_BUFFERING != 0,
	}, errors.Join(rightsErr, modeErr)
}

func identify(fd uintptr) (fileID, error) {
	var info windows.ByHandleFileInformation
	err := windows.GetFileInformationByHandle(windows.Handle(fd), &info)
	return fileID{uint64(info.VolumeSerialNumber), uint64(info.FileIndexHigh)<<32 | uint64(info.FileIndexLow)}, err
}

// createPrivate makes a file that nobody else can open, as it is not shared. The system
// deletes it when it is closed, however the process ends.
func createPrivate(path string) (*os.File, error) {
	name, err := windows.UTF16PtrFromString(path)
	if err != nil {
		return nil, err
	}
	h, err := windows.CreateFile(name, windows.GENERIC_READ|windows.GENERIC_WRITE, 0, nil,
		windows.CREATE_NEW, windows.FILE_FLAG_DELETE_ON_CLOSE, 0)
	if err != nil {
		return nil, err
	}
	return os.NewFile(uintptr(h), path), nil
}

// portable makes a full disk match syscall.ENOSPC, as it does on other systems.
func portable(err error) error {
	if errors.Is(err, windows.ERROR_DISK_FULL) || errors.Is(err, windows.ERROR_HANDLE_DISK_FULL) {
		return &cause{err.Error(), errors.Join(err, syscall.ENOSPC)}
	}
	return err
}
