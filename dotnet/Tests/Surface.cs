using System.Reflection;

namespace Tests;

/// <summary>Compares the library with Mono's reference assembly of System.Messaging, which REFERENCE names.</summary>
public static class Surface
{
    private const BindingFlags Declared =
        BindingFlags.Public | BindingFlags.Instance | BindingFlags.Static | BindingFlags.DeclaredOnly;
    private static readonly Assembly Ours = typeof(MessageQueue).Assembly;

    /// <summary>Prints one line for each public member of the reference, and for each that we add.</summary>
    public static void ListMembers()
    {
#pragma warning disable SYSLIB0018 // This runs under Mono.
        AppDomain.CurrentDomain.ReflectionOnlyAssemblyResolve += (_, wanted) =>
            Assembly.ReflectionOnlyLoad(wanted.Name);
        var reference = Assembly.ReflectionOnlyLoadFrom(Environment.GetEnvironmentVariable("REFERENCE")!);
#pragma warning restore SYSLIB0018
        foreach (var member in MembersOf(reference))
        {
            var own = Ours.GetType(member.DeclaringType!.FullName!)?.GetMembers()
                .FirstOrDefault(each => Signature(each) == Signature(member));
            var state = own is null
                ? "missing"
                : Has(own, "Unsupported")
                    ? "throws"
                    : Has(own, "NoEffect") || Has(own.DeclaringType!, "NoEffect") ? "no-effect" : "works";
            Console.WriteLine(
                $"member {state} {(member.DeclaringType.IsEnum ? "enum" : "class")} "
                + $"{member.DeclaringType.Name} {Signature(member)}");
        }

        static string Named(MemberInfo member) => $"{member.DeclaringType!.FullName} {Signature(member)}";
        foreach (var extra in MembersOf(Ours).Select(Named).Except(MembersOf(reference).Select(Named)))
        {
            Console.WriteLine($"extra {extra}");
        }
    }

    public static void EachUnsupportedMemberThrowsWithAReason()
    {
        using var queue = NewQueue();
        object[] owners =
        [
            queue,
            new Message(),
            new DefaultPropertiesToSend(),
            queue.GetMessageEnumerator2(),
            MessageQueue.GetMessageQueueEnumerator(),
            new MessageQueuePermission(),
            new MessageQueuePermissionAttribute(default),
            new ActiveXMessageFormatter(),
        ];
        object[] turnedOn =
        [
            true,
            Guid.NewGuid(),
            new byte[1],
            queue,
            Activator.CreateInstance(typeof(SecurityContext), nonPublic: true)!,
        ];
        foreach (var member in MembersOf(Ours).Where(each => Has(each, "Unsupported")))
        {
            var method = member is PropertyInfo property
                ? property.SetMethod ?? property.GetMethod!
                : (MethodInfo)member;
            var arguments = method.GetParameters()
                .Select(each => turnedOn.FirstOrDefault(each.ParameterType.IsInstanceOfType))
                .ToArray();
            var error = Throws<TargetInvocationException>(
                () => method.Invoke(owners.First(member.DeclaringType!.IsInstanceOfType), arguments));
            True(error.InnerException is NotSupportedException { Message.Length: > 50 });
        }
    }

    private static IEnumerable<MemberInfo> MembersOf(Assembly assembly) => assembly.GetExportedTypes()
        .Where(type => type.BaseType?.Name != nameof(MulticastDelegate))
        .SelectMany(type => type.GetMembers(Declared))
        .Where(member => member is not (MethodInfo { IsSpecialName: true } or FieldInfo { IsSpecialName: true }));

    private static bool Has(MemberInfo member, string mark) =>
        member.CustomAttributes.Any(each => each.AttributeType.Name == mark + "Attribute");

    /// <summary>With parameters' names, which a call may use, and with an enum's number.</summary>
    private static string Signature(MemberInfo member) => member switch
    {
        MethodBase method =>
            $"{(method.IsStatic ? "static " : "")}{(method as MethodInfo)?.ReturnType.Name} {method.Name}("
            + string.Join(", ", method.GetParameters().Select(each => $"{each.ParameterType.Name} {each.Name}")) + ")",
        PropertyInfo property =>
            $"{property.PropertyType.Name} {property.Name}{(property.GetSetMethod() is null ? "" : " set")}",
        FieldInfo field =>
            $"{field.FieldType.Name} {field.Name} {(field.IsLiteral ? field.GetRawConstantValue() : "")}",
        _ => member.Name,
    };
}
