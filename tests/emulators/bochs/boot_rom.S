// Stands in for the BIOS and the boot loader. Bochs has already put the kernel and the initramfs in
// memory, so all that is left is to enter protected mode and jump to Linux's PVH entry point.
// bochs.py defines the upper-case names.

        .set base, 0xf0000              // where a 64 KiB ROM appears

        .code16
start:  cli
        lgdtl %cs:gdt_pointer - start
        mov $1, %eax                    // CR0.PE
        mov %eax, %cr0
        ljmpl $8, $base + protected - start

        .code32
protected:
        mov $16, %eax
        mov %eax, %ds
        mov %eax, %es
        mov %eax, %ss
        // Bochs 2.7 backs guest memory with host blocks in order of first use, yet loads the image
        // as if they were in order of address. Reading it from start to end makes the two agree.
        mov $KERNEL_ADDRESS, %esi
1:      mov (%esi), %eax
        add $4096, %esi
        cmp $INITRAMFS_ADDRESS + INITRAMFS_BYTES + 4096, %esi
        jb 1b
        // Recent kernels use the first word of start_info as a stack, so it must be in RAM.
        mov $0x7000, %ebx
        mov %ebx, %edi
        mov $base + start_info - start, %esi
        mov $module - start_info, %ecx
        rep movsb
        mov $KERNEL_ENTRY, %eax
        jmp *%eax

        .balign 8
gdt:    .quad 0, 0x00cf9b000000ffff, 0x00cf93000000ffff   // null, flat code, flat data
gdt_pointer:
        .word 23
        .long base + gdt - start

        .balign 8
start_info:                             // struct hvm_start_info
        .long 0x336ec578, 1, 0, 1       // magic, version, flags, modules
        .quad base + module - start, base + command_line - start, 0, base + memory_map - start
        .long 2, 0                      // entries in the map
module: .quad INITRAMFS_ADDRESS, INITRAMFS_BYTES, 0, 0
memory_map:                             // address, size, 1 for RAM
        .quad 0, 0x9f000, 1
        .quad 0x100000, MEMORY_BYTES - 0x100000, 1
command_line:
        .asciz COMMAND_LINE

        .org 0xfff0                     // the reset vector
        .code16
        ljmp $base >> 4, $0
        .org 0x10000
